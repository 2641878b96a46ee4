"""From a recipe to components: `files` reads it, `plan` checks it and `build` builds it."""
