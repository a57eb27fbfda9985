"""What TensorFlow and TFLite share: channels-last windows, slicing, resizing and computed shapes."""
