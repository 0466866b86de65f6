"""Other frameworks' agents as apps. They use only names that the manual documents."""
