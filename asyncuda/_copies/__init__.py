"""Uploads, downloads and copies on the device."""
