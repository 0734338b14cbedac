"""The pretrained models, each with a card that gives its recipe, accuracy and terms."""
