"""The loop: observe, plan (pure), apply."""
