"""Convolution and pooling, on NHWC (channels-last) images."""
