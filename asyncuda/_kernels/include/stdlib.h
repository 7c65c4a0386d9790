// NVRTC has malloc, free and abs built in.
