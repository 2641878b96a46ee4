"""The prefix forest, which stores chains of tokens as trees."""
