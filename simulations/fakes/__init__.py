"""In-memory twins of the real adapters. Each passes the same contract tests as its twin."""
