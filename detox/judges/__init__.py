"""The Judge protocol, its back ends, and fitting, auditing and explaining a judge."""
