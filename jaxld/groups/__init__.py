"""Heuristic search for groups of rows. It proposes and polishes; the multifilter tree certifies."""
