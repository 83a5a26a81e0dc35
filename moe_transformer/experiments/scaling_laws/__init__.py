"""`moe scaling`: a scaling law over a folder of runs."""
