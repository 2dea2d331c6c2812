"""What both APIs stand on: listeners, authentication, errors and pages."""
