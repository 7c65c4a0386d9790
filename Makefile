# Each target makes its own environment in .venv. To use one that already has the dependencies,
# name its interpreter: make test PYTHON=python3
VENV_PYTHON := .venv/bin/python
PYTHON ?= $(VENV_PYTHON)
DIST ?= dist
ENGINE := asyncuda/_engine/_native.abi3.so

# $(call needs,extras): the stamp that says those extras are installed.
needs = $(if $(filter $(VENV_PYTHON),$(PYTHON)),.venv/.has-$(1))
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lint bench wheel clean
.PRECIOUS: .venv/.has-%

demo: $(call needs,demo) $(ENGINE)
	$(PYTHON) examples/photos.py $(PHOTOS)

test: $(call needs,test) $(ENGINE)
	$(PYTHON) -m pytest $(TESTS)

lint: $(call needs,test) $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"
	$(PYTHON) .ci/check_engine_layers.py

bench: $(call needs,demo) $(ENGINE)
	$(PYTHON) -m bench $(ROWS)

# It is built from the source archive, which shows that the archive is complete. With libstdc++
# linked in, it needs only a glibc as new as the compiler's; auditwheel puts that in its name.
wheel: $(call needs,wheel)
	rm -rf build/wheel
	LDFLAGS="$$LDFLAGS -static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections" \
		$(PYTHON) -m build --outdir build/wheel
	PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
		$(PYTHON) -m auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl

clean:
	rm -rf .venv build dist out *.egg-info $(ENGINE)

$(VENV_PYTHON):
	python3 -m venv .venv

.venv/.has-%: pyproject.toml | $(VENV_PYTHON)
	ASYNCUDA_SKIP_ENGINE=1 $(VENV_PYTHON) -m pip install --quiet "setuptools>=70.1" --editable ".[$*]"
	touch $@

.venv/.has-wheel: | $(VENV_PYTHON)
	$(VENV_PYTHON) -m pip install --quiet auditwheel build patchelf
	touch $@

$(ENGINE): setup.py $(wildcard engine/*.* engine/*/*)
	$(PYTHON) setup.py --quiet build_ext --inplace
	touch $@
