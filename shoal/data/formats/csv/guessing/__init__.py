"""Works out what a CSV file's options leave open: its delimiter, titles, header and types.
The rest of Shoal calls only `guess.guess`."""
