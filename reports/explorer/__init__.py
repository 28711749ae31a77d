"""The live explorer: a Dash app whose whole state is in its address."""
