"""`make bench`: the bridge and its peers in front of one fast legacy server."""
