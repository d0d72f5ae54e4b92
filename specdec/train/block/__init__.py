"""DFlash and DSpark: a few layers that run once for a whole block of drafts."""
