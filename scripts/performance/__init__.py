"""The parts of scripts/performance-page."""
