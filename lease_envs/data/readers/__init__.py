"""One reader for each format. A reader returns named columns, and leaves validation to
`assembly`."""
