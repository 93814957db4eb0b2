"""The row engine takes an operator with its own backward from a call to its launches. It knows no operator."""
