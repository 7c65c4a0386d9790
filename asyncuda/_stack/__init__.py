"""`gpu.stack`: from many samples to one batch on the device."""
