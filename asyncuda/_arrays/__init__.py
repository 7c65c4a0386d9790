"""DeviceArray, and lending one to another library."""
