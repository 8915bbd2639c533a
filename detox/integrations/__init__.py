"""What plugs the filters and the judges into other libraries."""
