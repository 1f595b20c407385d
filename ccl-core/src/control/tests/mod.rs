mod lobby;
mod messages;
mod sessions;
mod streams;
