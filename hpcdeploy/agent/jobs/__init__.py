"""Users' jobs. All of this runs on hosts too, with Python 3.9 and its standard library."""
