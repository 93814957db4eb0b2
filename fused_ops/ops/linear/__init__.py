"""`linear`, a layer with low-rank adapters whose weight may be coded. It has no kernel: the products are torch's."""
