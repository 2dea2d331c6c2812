"""The parts that both APIs share: listeners, authentication, errors and pages."""
