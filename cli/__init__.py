"""The command-line programs. Each command parses its arguments, makes a call and prints the result."""
