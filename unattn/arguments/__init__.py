"""The arguments of `attention`: one declaration for each in `table`, and the checks of the scalar ones in `scalars`."""
