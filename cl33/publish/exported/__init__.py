"""The files that `cl33 export` puts into a release. There they run without cl33."""
