"""Shapes, strides and sets of bytes. Nothing here touches memory."""
