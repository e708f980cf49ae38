"""The file formats. To add one, write a module with a `scan.RecordFormat` (as `tfrecord` has) or a
`columns.ColumnFormat` (as `parquet` has), and give it an entry in `registry`."""
