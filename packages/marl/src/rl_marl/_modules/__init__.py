"""Policies and critics for teams."""
