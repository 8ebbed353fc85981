"""Building blocks shared by every family. They compute through `Ops` and know no checkpoint."""
