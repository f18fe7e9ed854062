"""Making catalogs: from specs or for shapes, and by pruning or merging others."""
