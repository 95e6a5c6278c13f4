"""One reader for each format. A reader gives named columns, and judges none of them."""
