// A 3x3 binomial blur of each channel, with edges repeated. Pitches are in bytes.
template <class Pixel>
__global__ void blur(const Pixel* src, long src_pitch, Pixel* dst, long dst_pitch, int height,
                     int width, int channels) {
  long column = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (column >= (long)width * channels) return;
  int x = column / channels, channel = column % channels;
  for (int y = blockIdx.y; y < height; y += gridDim.y) {
    unsigned sum = 8;  // So that dividing by 16 rounds.
    for (int dy = -1; dy <= 1; ++dy) {
      auto row = (const Pixel*)((const char*)src + min(max(y + dy, 0), height - 1) * src_pitch);
      for (int dx = -1; dx <= 1; ++dx) {
        long neighbour = (long)min(max(x + dx, 0), width - 1) * channels + channel;
        sum += row[neighbour] * (dy ? 1 : 2) * (dx ? 1 : 2);
      }
    }
    ((Pixel*)((char*)dst + y * dst_pitch))[column] = sum / 16;
  }
}
