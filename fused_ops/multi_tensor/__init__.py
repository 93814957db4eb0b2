"""Takes lists of tensors to one launch: checks, grouping, staging and upload. It knows no operator."""
