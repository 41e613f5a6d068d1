"""Another server as a backend: Liquid, TypeSafe, or any that speaks System One."""
