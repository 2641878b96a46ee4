"""Finding plugins, loading their components, and filling and checking those components' options."""
