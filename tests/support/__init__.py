"""Real servers and scripted replies for the tests."""
