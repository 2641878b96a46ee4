"""The update step that every learner shares."""
