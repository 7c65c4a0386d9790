// NVRTC has bool built in.
