"""The transforms, and the DoFns around the parts in `runner`."""
