"""The datasets that DisCNN is trained and evaluated on."""
