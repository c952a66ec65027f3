"""The arithmetic under the model, where the speed tricks live."""
