import numpy as np
from PIL import Image
from scipy import ndimage
from support import ROOT, noise, run_python

EXAMPLES = ROOT / "examples"


def test_photos_blurs_every_kind_of_image_and_skips_the_rest(device, tmp_path):
    images = {
        "grey": noise((7, 301), np.uint8),
        "rgba": noise((33, 5, 4), np.uint8),
        "deep": noise((9, 11), np.uint16),
        "dot": noise((1, 1, 3), np.uint8),
    }
    (tmp_path / "more").mkdir()
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    Image.fromarray(images["grey"]).convert("P").save(tmp_path / "more" / "grey.gif")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "cut.png").write_bytes((tmp_path / "grey.png").read_bytes()[:900])

    out = tmp_path / "out"
    child = run_python(
        device, EXAMPLES / "photos.py", tmp_path, tmp_path / "gone.jpg", "--out", out
    )

    assert child.returncode == 0, child.stderr
    assert "5 match NumPy exactly. Skipped 3." in child.stdout
    assert all(name in child.stdout for name in ("notes.txt", "cut.png", "gone.jpg"))
    assert (out / "grey-blurred-2.png").exists()
    weights = np.outer([1, 2, 1], [1, 2, 1])[..., None]
    for name, pixels in images.items():
        expected = ndimage.convolve(np.atleast_3d(pixels).astype(int), weights, mode="nearest")
        with Image.open(out / f"{name}-blurred.png") as saved:
            assert np.array_equal(np.atleast_3d(saved), (expected + 8) // 16)


def test_depad(device):
    child = run_python(device, EXAMPLES / "depad.py")
    assert child.returncode == 0, child.stderr
    assert "224, 4)" in child.stdout
    assert "All match NumPy; host strides (193600, 12100, 220, 4)" in child.stdout


def test_overlap(device, tmp_path):
    child = run_python(device, EXAMPLES / "overlap.py", "--out", tmp_path)
    assert child.returncode == 0, child.stderr
    assert "serial: " in child.stdout and "overlapped: " in child.stdout
    assert "step 9" in (tmp_path / "overlapped.svg").read_text()
    assert "count_up" in (tmp_path / "serial.json").read_text()
