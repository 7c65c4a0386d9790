"""DeviceArray, with its shape, strides and dtype, and how DLPack describes those."""
