"""Reading services as a plain topology, and checks of the loader's arguments."""
