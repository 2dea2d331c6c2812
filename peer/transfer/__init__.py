"""Moving folders by content hash."""
