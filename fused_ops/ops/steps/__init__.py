"""The engine under every optimizer step. It knows no update rule."""
