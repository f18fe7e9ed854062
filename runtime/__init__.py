"""From a catalog to a result: support checks, selection and launching."""
