"""Other tools' results, in and out. docs/formats.md describes the formats and the rules."""
