"""The methods of the three papers, a file for each."""
