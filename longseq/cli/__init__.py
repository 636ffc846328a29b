"""The `longseq` command: flag parsing and output, with one module per subcommand."""
